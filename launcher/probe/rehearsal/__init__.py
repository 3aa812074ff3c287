"""The probe's part in `launch check`. No other run imports it.

`guards` and `mirror` keep a Python process from changing anything outside the scratch folder. `survey`
reports what the remedies would find in the script, and `cues` brings about the faults at known steps.
"""
