"""Storage, caching and tree helpers that know nothing of dialogues."""
