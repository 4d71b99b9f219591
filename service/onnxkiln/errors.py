"""An exception for each error code: `parity_failed` is `ParityFailed`. errors.pyi lists them."""

from onnxkiln.library.exceptions import BY_CODE as _BY_CODE

globals().update({kind.__name__: kind for kind in _BY_CODE.values()})
