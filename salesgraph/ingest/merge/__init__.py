"""The three-way merge of a row, its stored record and their base."""
