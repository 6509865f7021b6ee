"""Says why a process cannot use the card, and what to do about it."""

_ADVICE = {  # by the driver's words
    "busy or unavailable": (
        "The card admits one process at a time, and an evaluation needs two. "
        "Have its compute mode set to Default, or run under MPS"
    ),
    "out of memory": "Other processes have filled the card. End them, or choose another with CUDA_VISIBLE_DEVICES",
}


def refusal(who: str, error: str) -> str:
    advice = next((text for words, text in _ADVICE.items() if words in error), "`doctor` checks the driver and torch")
    first_line = error.strip().partition("\n")[0]
    return f"{who} cannot use the card ({first_line}). {advice}."
