"""Disclosure control: what a site lets out, and what a result may show.

A site checks each request and each answer (gate.py) against its `Policy` and the `Limits` that follow from
its rows. The analyst's copy checks pooled totals (totals.py) and suppresses small cells in results.
"""
