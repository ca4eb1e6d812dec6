"""The promises about speed that the two sets of rows do not cover. Each section is a function that gives a table."""
