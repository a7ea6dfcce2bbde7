"""The largest input that is read. docs/formats.md lists the same figures."""

from trojanscan.errors import ScanError

FILE_BYTES = 16 << 30
ARCHIVE_BYTES = 16 << 30  # a zip archive's members, unpacked
STREAM_BYTES = 2 << 30  # an .xz, .gz or .bz2 file or an .npz, unpacked; these are held in memory
PACKING_RATIO = 200  # of a zip archive that unpacks to more than PACKING_FREE_BYTES
PACKING_FREE_BYTES = 1 << 30
ARCHIVE_MEMBERS = 100_000
PICKLE_BYTES = 256 << 20
PICKLE_STEPS = 3_000_000
SCRIPT_BYTES = 16 << 20
TENSOR_VALUES = 1 << 30
MODEL_VALUES = 1 << 32
REPEATS = 32  # of each stored value, on average
MODELS_IN_FILE = 100
NESTING = 100
LAYERS = 20_000
ATTRIBUTES = 1_000_000  # of all layers together, weights included
ACTIVATION_VALUES = 1 << 28  # one intermediate result, for one or two images
OPERATIONS = 100_000  # in one forward pass
CLASSES = 100_000
IMAGE_PIXELS = 80_000_000
INPUT_SIDE = 2048
FIXED_BATCH = 256


class LimitError(ScanError):
    """Input past a limit. Unlike other failures, it is never answered by trying another way."""


def check(value: float, limit: int, what: str) -> None:
    """Refuse a value over its limit."""
    if value > limit:
        shown = f"{value:,}" if value < 1e30 else "beyond counting"
        raise LimitError(f"{what} is {shown}, over the limit of {limit:,}; check that this is the intended file.")
