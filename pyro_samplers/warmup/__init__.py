"""Warm-up, as a schedule of stages that each take a chain's state to a new one.

An ``Adaptation`` learns from windows of draws, by ``init``, ``update`` and ``final``. Any other
stage is a function. ``schedule`` lists the stages, ``windows`` has the adaptations, and
``constants`` their settings.
"""
