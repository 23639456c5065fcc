"""The intermediate representation: sizes, specs, graphs, and how operators build them."""
