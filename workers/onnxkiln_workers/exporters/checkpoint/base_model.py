"""Open the base that an adapter names. That name comes from a file, and is not trusted."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import (
    is_local,
    parse_model_id,
    parse_revision,
    real_path,
    upload_hash,
)
from onnxkiln_workers.contract.model_roots import is_confined
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.exporters.bundle.orders import BasePin, HubEntry
from onnxkiln_workers.exporters.checkpoint.repository import Repository, local_repository


@dataclass
class BaseFinder:
    from_hub: Callable[[str, str | None, Emit, HubEntry | None], Repository]
    emit: Emit
    roots: tuple[Path, ...] | None  # under which a base may lie on disk; None for anywhere
    pin: BasePin | None = None

    def open(self, adapter: str, named: str, revision: str | None) -> Repository:
        try:
            pin = self.pin or self._allowed(named.strip(), revision)
            if is_local(pin.model_id):
                base = local_repository(Path(pin.model_id))
            else:
                base = self.from_hub(pin.model_id, pin.revision, self.emit, pin.entry)
        except KilnError as error:
            raise KilnError(
                error.code,
                f"{adapter} is an adapter, and the base in its adapter_config.json cannot be "
                f"used. {error.message}",
            ) from error
        self.pin = BasePin(pin.model_id, pin.revision, base.hub_entry)
        return base

    def _allowed(self, named: str, revision: str | None) -> BasePin:
        is_path = named.startswith(("/", ".", "~")) and named.isprintable()
        # As for peft, a folder goes before a Hub id; but a service has no working folder to offer.
        if not is_path and not (self.roots is None and os.path.isdir(named)):  # noqa: PTH112
            reference = parse_model_id(named)
            if reference.subfolder:
                raise KilnError(
                    ErrorCode.INVALID_MODEL_ID,
                    f"{named[:200]!r} is a folder inside a repository. Put the base's files "
                    "beside the adapter.",
                )
            if not upload_hash(reference.model_id):
                wanted = parse_revision(revision) if revision else reference.revision
                return BasePin(reference.model_id, wanted, None)
        elif self.roots is None or (is_local(named) and is_confined(real_path(named), self.roots)):
            if not os.path.isdir(folder := real_path(named)):  # noqa: PTH112
                raise KilnError(
                    ErrorCode.MODEL_NOT_FOUND,
                    f"There is no folder {named[:200]!r}. Correct base_model_name_or_path, or put "
                    "the base's files beside the adapter.",
                )
            return BasePin(str(folder), None, None)
        way_out = "Name a Hub id there, or put the base's files beside the adapter."
        if self.roots:
            cause = "is no absolute path under ONNXKILN_MODEL_ROOTS, or has a link that leaves them"
        else:
            cause = "is no Hub id, which alone an adapter from the Hub or an upload may name"
        raise KilnError(ErrorCode.PATH_NOT_ALLOWED, f"{named[:200]!r} {cause}. {way_out}")
