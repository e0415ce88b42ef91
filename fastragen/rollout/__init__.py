"""Playing episodes: the turn driver, chat bookkeeping and the engines."""
