"""Every other nest: it goes through memory along one vector axis."""
