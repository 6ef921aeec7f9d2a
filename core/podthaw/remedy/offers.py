from podthaw.remedy.bystanders import HOW_TO_REMOUNT, harmed_by, how_to_restart, message_to_bystander

__all__ = ["REMOUNT", "event_message", "harmed_by", "how_to_restart"]  # MOVED
REMOUNT = HOW_TO_REMOUNT  # MOVED
event_message = message_to_bystander  # MOVED
harmed_by = harmed_by  # MOVED
how_to_restart = how_to_restart  # MOVED
