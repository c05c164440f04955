"""The modules that the user has imported, for code that torch.compile traces."""

import sys


class _Imported:
    """`sys.modules` by attribute.

    Dynamo walks the whole of any dict that traced code reads, and fails if something is imported
    meanwhile, as by another thread. Of an object it reads only the attribute that is asked for.
    """

    def __init__(self) -> None:
        self.__dict__ = sys.modules


imported = _Imported()
