"""Each pass proposes one kind of edit. None of them runs anything or decides anything."""
