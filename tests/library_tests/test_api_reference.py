from docs.make_api import PAGE, page


def test_the_page_follows_the_docstrings():
    assert PAGE.read_text(encoding="utf-8") == page(), "out of date: run python docs/make_api.py"
