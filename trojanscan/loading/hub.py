"""timm and Hugging Face folders. Only the libraries' own architectures are built, from settings that are plain data."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trojanscan.errors import ScanError, describe
from trojanscan.loading import architectures, limits
from trojanscan.loading.checkpoint import hostile, read_checkpoint
from trojanscan.loading.extras import require
from trojanscan.loading.formats import damaged, identify, open_model
from trojanscan.loading.hub_files import CONFIG, PREPROCESSOR
from trojanscan.loading.network import GIVE_CODE, Network, UnrunnableError
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.threats import shown
from trojanscan.textfiles import read_json

# Settings that make a library open a file, fetch something or pick other code.
_REACHING = re.compile(r"pretrained|checkpoint_path|cache_dir|backbone|kernels?$|implementation|quantization|remote")
_BICUBIC = 3  # Pillow's number for it, which Hugging Face uses


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file. The format sorts them by name."""
    library = require("safetensors", "timm")
    try:
        with library.safe_open(path, "pt") as file:
            # Copies, because the library maps the file, which could change under the scan.
            state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except library.SafetensorError as error:
        raise damaged(path.name, shown(error)) from error
    return dict(sorted(state.items(), key=lambda item: _forward_order(item[0])))


def _forward_order(key: str) -> tuple[bool, str]:
    """Numbers in their order and a named head last, as in a state dict."""
    head = re.search(r"^((model|net|module)\.)*(fc|classifier|heads?|linear)\d*\.", key)
    return bool(head), re.sub(r"\d+", lambda run: run[0].zfill(9), key)


def read_hub_model(files: list[Path], options: LoadOptions) -> Network:
    """The network whose weights are in `files`, as the config.json beside them describes it."""
    folder = files[0].parent
    config = read_json(folder / CONFIG, allow_nan=True)
    preprocessor = read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).is_file() else {}
    network = Network({})
    for name, settings in ((CONFIG, config), (PREPROCESSOR, preprocessor)):
        if isinstance(settings, dict):
            _find_reaching(name, settings, network.threats)
    try:
        for file in files:
            _read_weights(file, network)
        is_timm = "pretrained_cfg" in config and "architecture" in config
        try:
            (_timm_input if is_timm else _transformers_input)(network, config, preprocessor)
            if options.factory or options.arch:
                architectures.attach(network, options)
            elif network.threats:
                raise UnrunnableError(f"it asks for code or files of its own, which are never used; {GIVE_CODE}")
            else:
                network.net = (_timm_net if is_timm else _transformers_net)(config, network.weights)
        except UnrunnableError as reason:
            network.cannot_run(reason)
        except ScanError:
            raise
        except Exception as error:  # the libraries raise many kinds for settings that they dislike
            cause = shown(describe(error))
            raise ScanError(f"The settings in {folder} are not usable ({cause}); download the model again.") from error
    except ScanError as error:
        if network.threats:
            raise hostile(folder.name, network.threats) from error
        raise
    if files[0].suffix == ".safetensors" and (folder / "pytorch_model.bin").exists():
        network.notes.append("pytorch_model.bin was not read; if that is the file you load, scan it by name.")
    return network


def _find_reaching(name: str, settings: dict[str, Any], threats: list[str]) -> None:
    for key in ("auto_map", "custom_pipelines"):
        if settings.get(key):
            threats.append(f"{name} names code to run ({key}: {shown(settings[key])})")
    for key, value in settings.items():
        if "implementation" in key and "/" in str(value):
            threats.append(f"{name} names code to download ({shown(key)}: {shown(value)})")
    if ":" in str(settings.get("architecture")):
        threats.append(f"{name} names another model to fetch ({shown(settings['architecture'])})")
    arguments = settings.get("model_args")
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        if _REACHING.search(key) and value:
            threats.append(f"{name} asks timm to load something else ({shown(key)}: {shown(value)})")


def _read_weights(path: Path, network: Network) -> None:
    if not path.is_file():
        raise ScanError(f"The weights file {shown(path)} is missing; download the model again.")
    with open_model(path) as file:
        if identify(file, path.name) == "safetensors":
            network.weights |= read_safetensors(path)
            return
        checkpoint = read_checkpoint(file, path.name)
    network.threats += checkpoint.threats
    state = checkpoint.content
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ScanError(f"{path.name} is not a state dict; download the model again.")
    network.weights |= state


def _crop(share: float) -> float:
    if not 0.25 <= share <= 2:
        raise ValueError(f"a crop of {share}")
    return min(share, 1)


def _timm_input(network: Network, config: dict[str, Any], _preprocessor: Any) -> None:
    stated = config["pretrained_cfg"]
    network.channels, *size = stated.get("input_size", (None,))
    network.declared = LoadOptions(size=tuple(size) or None, mean=stated.get("mean"), std=stated.get("std"))
    network.crop = None if stated.get("crop_mode") == "squash" else _crop(stated.get("crop_pct", 0.875))
    network.bicubic = stated.get("interpolation") == "bicubic"
    names = config.get("label_names")
    network.class_names = [shown(name) for name in names] if isinstance(names, list) else None


def _timm_net(config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    timm, name = require("timm", "timm"), str(config["architecture"])
    if not re.fullmatch(r"[\w.]+", name) or not timm.is_model(name):
        raise UnrunnableError(f"the installed timm has no {shown(name)}; upgrade timm or give --factory")
    settings = {key: value for key, value in config.get("model_args", {}).items() if not _REACHING.search(key)}
    classes = config.get("num_classes", config["pretrained_cfg"].get("num_classes", 1000))
    if not classes:
        raise ScanError(f"This {name} is a feature extractor, not an image classifier; give a model with its head.")
    limits.check(classes, limits.CLASSES, "The number of classes")
    if config.get("global_pool"):
        settings.setdefault("global_pool", config["global_pool"])
    if config["pretrained_cfg"].get("input_size", [3])[0] == 1:
        settings.setdefault("in_chans", 1)
    with architectures.unfilled():
        net = timm.create_model(name, pretrained=False, **settings | {"num_classes": classes})
    architectures.fill(net, {key.removeprefix("timm_model."): value for key, value in state.items()}, name)
    return net


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        return (size["height"], size["width"]) if "height" in size else _sides(size.get("shortest_edge"))
    return LoadOptions(size=size).size


def _transformers_input(network: Network, config: dict[str, Any], stated: dict[str, Any]) -> None:
    kinds = [str(kind) for kind in config.get("architectures") or []]
    if kinds and not any("ImageClassification" in kind for kind in kinds) and not network.threats:
        raise ScanError(f"The model is a {shown(kinds[0])}, not an image classifier; give an image classifier.")
    labels = {int(index): shown(name) for index, name in (config.get("id2label") or {}).items()}
    network.class_names = [labels[index] for index in sorted(labels)] or None
    resized = _sides(stated.get("size"))
    size = resized or _sides(config.get("image_size"))
    if resized and stated.get("do_center_crop", "crop_size" in stated) and stated.get("crop_size"):
        size = _sides(stated["crop_size"]) or resized
        network.crop = _crop(size[0] / resized[0])
    elif resized and stated.get("crop_pct") and resized[0] < 384:
        network.crop = _crop(stated["crop_pct"])
    network.bicubic = stated.get("resample") == _BICUBIC
    if not stated:
        network.declared = LoadOptions(size=size)
        return
    # Rescaling is (255 * pixels * factor - offset), which folds into the mean and the deviation.
    gain = 255 * (stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1)
    offset = 1 if stated.get("rescale_offset") else 0
    normalised = stated.get("do_normalize", "image_mean" in stated)
    plain = LoadOptions(mean=stated["image_mean"], std=stated["image_std"]) if normalised else LoadOptions()
    power = 2 if stated.get("include_top") else 1  # EfficientNet's processor divides twice
    network.declared = LoadOptions(
        size=size,
        pixel_range=1,
        channel_order="bgr" if stated.get("do_flip_channel_order") else "rgb",
        mean=tuple((mean + offset) / gain for mean in plain.mean or (0,)),
        std=tuple(std**power / gain for std in plain.std or (1,)),
    )


def _transformers_net(config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    transformers, kind = require("transformers", "huggingface"), str(config["model_type"])
    if kind not in transformers.CONFIG_MAPPING or kind.startswith("timm"):
        raise UnrunnableError(f"the installed transformers has no {shown(kind)}; upgrade it or give --factory")
    config_class = transformers.CONFIG_MAPPING[kind]
    found = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(config_class, None)
    if found is None:
        raise ScanError(f"A {shown(kind)} model is not an image classifier; give an image classifier.")
    choices = found if isinstance(found, tuple) else (found,)
    model_class = next((one for one in choices if one.__name__ in (config.get("architectures") or [])), choices[0])
    limits.check(config.get("num_labels", 0), limits.CLASSES, "The number of classes")
    allowed = {*config_class().to_dict(), "num_labels"} - {"dtype", "torch_dtype", "model_type"}
    settings = config_class(**_plain({key: value for key, value in config.items() if key in allowed}))
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with architectures.unfilled():  # weights that the file lacks would be made at the size that the settings ask
            asked = sum(parameter.numel() for parameter in model_class(settings).parameters())
        limits.check(
            asked, 2 * sum(map(Tensor.numel, state.values())) + (1 << 24), "The size that config.json asks for"
        )
        net, report = model_class.from_pretrained(
            None, config=settings, state_dict=dict(state), output_loading_info=True, attn_implementation="eager"
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise ScanError(f"The weights do not fit {kind}: the key {missing[0]} is missing; give a trained classifier.")
    return net


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) and not key.endswith(("label", "2id")) else value
        for key, value in settings.items()
        if not key.startswith("_") and not _REACHING.search(key)
    }
