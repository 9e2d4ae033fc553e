"""Reasoning budgets: the plan made from a request, and the state machine that follows reasoning."""
