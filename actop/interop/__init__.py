"""The libraries around actop, each loaded when one of its objects is first met."""
