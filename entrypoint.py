"""NIST TrojAI's command lines. Bare flags mean `infer`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

PATH_FLAGS = {
    "model_filepath": "the model to scan",
    "result_filepath": "where the probability is written",
    "features_filepath": "where the features are written, as CSV",
    "scratch_dirpath": "a folder for temporary files and the cache of `configure`",
    "examples_dirpath": "clean example images",
    "metaparameters_filepath": "the settings (default: metaparameters.json beside this file)",
    "schema_filepath": "a JSON schema for the settings",
    "learned_parameters_dirpath": "read by `infer`, written by `configure`",
    "configure_models_dirpath": "the labelled models for `configure`",
    "round_training_dataset_dirpath": "accepted and not used",
    "source_dataset_dirpath": "accepted and not used",
}
REQUIRED = {
    "infer": ("model_filepath", "result_filepath"),
    "configure": ("configure_models_dirpath", "learned_parameters_dirpath"),
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", nargs="?", choices=tuple(REQUIRED), default="infer")
    for flag, meaning in PATH_FLAGS.items():
        parser.add_argument(f"--{flag}", type=Path, metavar="PATH", help=meaning)
    parser.add_argument("--configure_mode", action="store_true", help="the same as `configure`")
    parser.add_argument("--automatic_configuration", action="store_true", help="also tune LightGBM's settings")
    flags = parser.parse_args(arguments)
    if flags.configure_mode:
        flags.mode = "configure"
    if missing := [f"--{flag}" for flag in REQUIRED[flags.mode] if getattr(flags, flag) is None]:
        parser.error(f"{flags.mode} needs {' and '.join(missing)}")
    return flags


def run(flags: argparse.Namespace) -> None:
    from detector import Detector
    from trojanscan.errors import ScanError

    if flags.mode == "infer":
        for output in filter(None, (flags.result_filepath, flags.features_filepath)):
            if output.resolve() == flags.model_filepath.resolve():
                raise ScanError(f"{output} is the model itself: give another path for the output")
            output.unlink(missing_ok=True)
    detector = Detector(flags.metaparameters_filepath, flags.learned_parameters_dirpath, flags.schema_filepath)
    if scratch := flags.scratch_dirpath:
        scratch.mkdir(parents=True, exist_ok=True)
        os.environ.update(dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"), str(scratch.resolve())))
    if flags.mode == "infer":
        detector.infer(flags.model_filepath, flags.result_filepath, flags.examples_dirpath, flags.features_filepath)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            detector.configure(
                flags.configure_models_dirpath, scratch or Path(temporary), flags.automatic_configuration
            )


def main(arguments: list[str] | None = None) -> int:
    flags = parse(arguments)
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    from trojanscan.errors import describe, printable

    try:
        run(flags)
    except Exception as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
