"""Nests in which two independent loops each reread what the other steps through."""
