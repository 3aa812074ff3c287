"""Presents runs to people: terminal messages, `launch status`, the HTML report and notifications."""
