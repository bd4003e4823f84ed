"""Ctrl-C at chosen moments of a call."""

import itertools
import signal
import sys


def interrupted(action, moment):
    """Run `action`, with a real SIGINT at its `moment`th call or return. Say if it got that far."""
    events = itertools.count()

    def profile(*_):
        if next(events) == moment:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
    return next(events) > moment
