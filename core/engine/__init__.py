"""Planning the work, doing it, publishing the results, and cleaning up. It knows no scheduler."""
