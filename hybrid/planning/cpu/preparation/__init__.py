"""Rules that run over the whole program, before any nest is planned."""
