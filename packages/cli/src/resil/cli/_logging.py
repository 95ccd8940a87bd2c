import logging


def show_messages(handler: logging.Handler) -> None:
    """Show what the libraries have to say; files that they keep get the details too."""
    handler.setLevel(logging.INFO)
    logger = logging.getLogger("resil")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
