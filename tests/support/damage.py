"""Putting the wrong thing anywhere in nested data."""

from hypothesis import strategies as st

JUNK = st.sampled_from([None, True, -1, 0, 3, 2**47, 2**62, 10**30, 1.5, "", "x", [], [[]], {}])


class Place(tuple):
    def put(self, data, value):
        for key in self[:-1]:
            data = data[key]
        data[self[-1]] = value


def places_in(data, above=()):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield Place((*above, key))
            yield from places_in(data[key], (*above, key))
