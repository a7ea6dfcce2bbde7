"""Sorts what a pickle names into what checkpoints ordinarily hold and what reaches for more."""

import re
import sys
from collections.abc import Mapping

# Calls that only make data. They are recorded like any other call, and not made.
_DATA = re.compile(
    r"""builtins\.(set|frozenset|dict|list|tuple|int|float|complex|bool|str|bytes|bytearray|slice|range|object)
    |builtins\.(long|unicode|xrange)
    |collections\.(OrderedDict|defaultdict|Counter|deque)
    |_codecs\.encode|copyreg\._reconstructor|functools\.partial|argparse\.Namespace|types\.SimpleNamespace
    |datetime\.(date|time|datetime|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction|uuid\.UUID
    |pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path|typing\.Any
    |numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    |numpy\.random\._pickle\.__(randomstate|generator|bit_generator)_ctor
    |torch\.(Size|device|Tensor|\w*Storage|storage\.(UntypedStorage|_load_from_bytes)|serialization\._get_layout)
    |torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor|sparse_tensor)
    |torch\._tensor\._rebuild_from_type_v2|torch\.nn\.backends\.thnn\._get_thnn_function_backend
    |torch\.jit\._pickle\.(build_(int|double|bool|tensor)list|restore_type_tag)
    |torchvision\.transforms\.functional\.InterpolationMode|timm\.layers\.format\.Format
    |transformers\.trainer_utils\.\w+(Strategy|Type)""",
    re.VERBOSE,
)
# Parts of the libraries in every user's environment that read, write, download, compile or evaluate.
_POWERFUL = re.compile(
    r"""torch\.(load|save|from_file|compile|hub|serialization|package|jit|fx|ops|export|distributed\.rpc)\b
    |torch\.(_dynamo|_inductor|utils\.(cpp_extension|collect_env|bottleneck|model_zoo))\b
    |numpy\.(load\w*|save\w*|fromfile|memmap|testing|f2py|distutils|lib|ctypeslib)\b
    |(pip|setuptools|requests|httpx|urllib3|aiohttp|dill|cloudpickle|joblib|commands)\.
    |.*\.(from_file|os|sys|subprocess|builtins|importlib|__[a-z]+__)(\.|$)""",
    re.VERBOSE,
)


def shown(text: object) -> str:
    """Text from a model file, made safe for one line of a terminal."""
    return "".join(char if char.isprintable() else "?" for char in str(text)[:160])


def reached(names: Mapping[str, bool]) -> list[str]:
    """The threats among a pickle's names, each given with whether it would be called."""
    return [
        f"the pickle {'calls' if called else 'refers to'} {shown(path)}"
        for path, called in names.items()
        if not _DATA.fullmatch(path)
        and (called or path != "builtins.getattr")  # otherwise it only spelt another of the names
        and (called or path.partition(".")[0] in sys.stdlib_module_names or _POWERFUL.match(path))
    ][:20]
