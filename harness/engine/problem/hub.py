"""Recognises a failure to fetch a model from Hugging Face, which KernelBench's level 4 does."""

import traceback

from harness.settings import Settings

_LIBRARIES = ("huggingface_hub", "transformers")


def advice(error: BaseException, settings: Settings) -> str:
    """A sentence to append to the error's. Empty for any other error."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    is_theirs = any(module.partition(".")[0] in _LIBRARIES for module in modules)
    if not (is_theirs and (isinstance(error, OSError) or type(error).__module__.startswith(("httpx", "httpcore")))):
        return ""
    if settings.sandbox == "strict":
        return "; the model cannot be fetched under --sandbox strict, which has no network. Run `hf download` first"
    return (
        "; the model cannot be fetched from Hugging Face. "
        "Check its name, the network and HF_TOKEN, or fill the cache beforehand with `hf download`"
    )
