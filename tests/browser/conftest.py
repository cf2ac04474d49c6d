import pytest

from tests.support.browser import Visitor, chromium


# Not for the whole session: Playwright leaves an event loop running, and Django objects to that.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """`visit(site)` is a new visitor. The test fails if a page of theirs has complained."""
    visitors = []

    def new_visitor(site, **options):
        visitors.append(Visitor(browser, site, **options))
        return visitors[-1]

    yield new_visitor
    complaints = [complaint for visitor in visitors for complaint in visitor.complaints]
    for visitor in visitors:
        visitor.context.close()
    assert complaints == []
