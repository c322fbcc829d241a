"""Running episodes: turns, tokenising, routing, agents and scoring, in the coordinator's process or its workers."""
