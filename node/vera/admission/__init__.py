"""Admission of uninvited keys by a semantic challenge. See `spec/admission.md`."""
