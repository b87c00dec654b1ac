"""For the few tests that must reach past the trainer's public attributes."""


def call_of(trainer):
    return trainer._call()
