"""Which files make up a timm or Hugging Face model."""

from pathlib import Path

from trojanscan.errors import ScanError
from trojanscan.loading.threats import shown
from trojanscan.textfiles import read_json

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def _is_hub_folder(folder: Path) -> bool:
    config = read_json(folder / CONFIG, allow_nan=True) if (folder / CONFIG).is_file() else None
    if not isinstance(config, dict):
        return False
    return "model_type" in config or "auto_map" in config or {"architecture", "pretrained_cfg"} <= config.keys()


def weight_files(model: Path) -> list[Path]:
    """The weights of such a folder, or of its weights file; nothing for any other model."""
    folder = model if model.is_dir() else model.parent
    names = WEIGHTS if model.is_dir() else [name for name in WEIGHTS[::2] if name == model.name]
    main = next((folder / name for name in names if (folder / name).is_file()), None)
    if main is None or not _is_hub_folder(folder):
        return []
    if main.suffix != ".json":
        return [main]
    index = read_json(main)
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not shards:
        raise ScanError(f"{main} lists no weight files; download the model again.")
    for shard in map(str, shards.values()):
        if Path(shard).name != shard:
            raise ScanError(f"{main} is unsafe: it points to {shown(shard)}, outside its folder. Nothing was read.")
    return [folder / shard for shard in sorted(set(map(str, shards.values())))]


def config_files(model: Path) -> list[Path]:
    """The settings that are read with those weights."""
    files = [weights.parent / name for weights in weight_files(model)[:1] for name in (CONFIG, PREPROCESSOR)]
    return [file for file in files if file.is_file()]
