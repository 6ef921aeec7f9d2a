"""The node's history: recording it, storing it, and answering for it.

sampler ──> recorder, resample ──> writer ──> store <── retention
HistoryRequest ──> answers ──────> writer ──> query ──> store
"""
