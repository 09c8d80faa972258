"""Requests as people have them: JSON, a curl command, a log line or a printed Python dict.

`load` is the way in. The text is only parsed: nothing in it is ever executed.
"""
