"""One module for each corpus format. Each has `NAME`, `ID_KEY`, `matches_record` and `convert_dialogue`."""
