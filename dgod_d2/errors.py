"""The exception for errors that the user can correct."""


class DGODError(Exception):
    """Invalid input or config. The message names the cause and the fix; commands print it without a traceback."""
