"""The objects that users hold. They check arguments, document, and call the layers below."""
