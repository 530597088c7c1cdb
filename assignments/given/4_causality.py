"""Assignment 4: a test that a language model cannot cheat."""

from model import GPT


def leaks(gpt: GPT) -> bool:
    """Whether some logit can depend on a later token, or on another row of the batch.

    gpt(tokens) takes (rows, gpt.config.context) ids below gpt.config.vocab_size. The model may be
    trained or new, and it is yours to change.
    """
    raise NotImplementedError("assignment 4: write causality.leaks")
