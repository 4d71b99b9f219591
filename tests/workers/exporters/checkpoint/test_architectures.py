import transformers
from packaging.version import Version

from onnxkiln_workers.exporters.checkpoint.architectures import Architecture, architectures
from tests.workers.exporters.checkpoint.optimum_table import installed_table

INSTALLED = Version(transformers.__version__)


def test_the_table_says_what_the_installed_libraries_can_export():
    """If not, run `make docs`. An older transformers has a part of the table."""
    installed = {name: Architecture(**entry) for name, entry in installed_table().items()}
    if INSTALLED.release >= (4, 57):
        assert installed == architectures()
    for name, listed in architectures().items():
        if listed.tasks and Version(listed.oldest_transformers) <= INSTALLED:
            assert installed[name].tasks == listed.tasks
            assert installed[name].is_encoder_decoder == listed.is_encoder_decoder
            assert installed[name].classes.items() <= listed.classes.items()
