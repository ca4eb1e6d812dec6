"""The one way that text gets into HTML or SVG: as the text of an element, which the serialiser quotes."""

from xml.etree.ElementTree import Element, SubElement

from hybrid.errors import printable


def add(parent: Element, tag: str, text: str = "", style: str = "", **attributes: object) -> Element:
    """`style` is a class of the report's stylesheet. An underscore in an attribute's name stands for a hyphen."""
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named | ({"class": style} if style else {}))
    element.text = printable(text)
    return element
