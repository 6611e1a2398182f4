"""Lift, recognise and rewrite FX graphs into specs. Nothing here knows a device."""
