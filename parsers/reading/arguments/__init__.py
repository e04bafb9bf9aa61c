"""A call's arguments, in each syntax that models write, turned into JSON."""
