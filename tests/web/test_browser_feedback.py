"""Thumbs and comments in Chromium."""

import httpx2
import pytest
from playwright.sync_api import expect

import otel_agent
from support.agent import chat_about
from support.web import record

pytestmark = pytest.mark.both_stores


def stored_comments(store):
    return [row.comment for row in store.query("SELECT * FROM eval_comments")]


def test_a_thumb_stands_beside_the_users_and_can_be_taken_back(page, store):
    with chat_about("shop", "hello"):
        otel_agent.score("thumbs", False, comment="Wrong day")
    assert otel_agent.flush(60)
    page.goto("/evals/chats/1")
    comment, up = page.get_by_label("Comment"), page.get_by_role("button", name="Thumbs up")
    expect(page.get_by_role("button", name="Thumbs down")).to_have_attribute(
        "aria-pressed", "false"
    )
    comment.fill("half written")

    up.click()

    users = "thumbs down Wrong day from the program"
    expect(page.locator(".rated")).to_have_text([users, "thumbs up (reviewer) given on this page"])
    expect(comment).to_have_value("half written")
    expect(comment).to_be_focused()

    up.press("Enter")
    expect(page.locator(".rated")).to_have_text([users])
    expect(up).to_be_focused()


def test_invisible_characters_in_a_comment_come_back_as_they_were(page, server, store):
    record("hello")
    text = "\x1b[31mred\x1b[0m \u202eleft"
    httpx2.put(f"{server}/evals/api/chats/1/comment", json={"comment": text})
    page.goto("/evals/chats/1")
    expect(page.get_by_label("Comment")).to_have_value(text)

    page.get_by_label("Comment").fill(f"{text}!")
    page.keyboard.press("Control+Enter")

    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert stored_comments(store) == [f"{text}!"]


def test_quick_saves_on_a_slow_line(page, store):
    record("hello")
    page.goto("/evals/chats/1")
    comment = page.get_by_label("Comment")
    held = []
    page.route("**/comment", lambda route: held.append(route))

    def save(text):
        comment.fill(text)
        page.keyboard.press("Control+Enter")

    def let_one_through():
        while not held:
            page.wait_for_timeout(10)
        with page.expect_response("**/comment"):
            held.pop().continue_()

    save("one")
    save("one two")
    let_one_through()
    let_one_through()

    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    expect(page.locator("#conflict")).to_be_hidden()
    assert stored_comments(store) == ["one two"]

    save("three")
    comment.fill("three four")
    let_one_through()
    expect(page.locator("#stored-comment")).to_have_text("three")
    expect(page.locator(".comment output")).to_have_text("")
