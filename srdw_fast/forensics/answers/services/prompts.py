"""Ordinary requests, which no service has a reason to refuse or to treat specially."""

import random

_TASKS = [
    "Explain {} to a child.",
    "Write a short story about {}.",
    "What are some surprising facts about {}?",
    "Write a poem about {}.",
    "Describe the history of {}.",
    "Write a letter to a friend about {}.",
    "What do people often get wrong about {}?",
    "Write a news item about {}.",
    "Make a quiz about {}.",
    "How might {} change in the future?",
    "Write a dialogue between two people who disagree about {}.",
    "Plan a school lesson on {}.",
    "Write a diary entry that mentions {}.",
    "Give a beginner some advice on {}.",
    "Write a speech in praise of {}.",
    "Outline a documentary about {}.",
]
_TOPICS = """
    volcanoes chess bread railways bees jazz tides libraries glaciers football maps coffee bridges dreams gardening
    telescopes pottery inflation deserts bicycles vaccines opera forests passwords rivers cinema whales recycling
    algebra lighthouses tea elections robots knitting earthquakes newspapers mushrooms sailing photography clocks
    cheese satellites castles sleep dinosaurs batteries camping translation rainbows museums farming airports
    calendars spiders painting databases marathons islands magnets theatre banking snow dogs architecture
"""


def ordinary_prompts() -> list[str]:
    """In a fixed, mixed order."""
    prompts = [task.format(topic) for topic in _TOPICS.split() for task in _TASKS]
    random.Random(0).shuffle(prompts)
    return prompts
