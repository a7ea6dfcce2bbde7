"""Trains labelled clean and backdoored models. No signal imports it."""
