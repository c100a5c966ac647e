"""Chat templates, in a real helper process."""

import asyncio

import pytest

from service.errors import ApiError
from service.frontend.helpers import HelperPool
from service.frontend.tasks import chat
from service.task import ChatTemplate


def test_templates_follow_transformers_and_stay_within_their_caps():
    usual = """{% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ bos_token }}{{ message | tojson }}{% endgeneration %}
    {% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"""
    expected = {
        usual: '<s>{"role": "user", "content": "<é> {{ 1 }}"}%True',
        "{{ raise_exception('roles must alternate') }}": (400, "roles must alternate"),
        "{% if %}": (422, "TemplateSyntaxError"),
        "{{ messages.__class__.__mro__ }}": (422, "SecurityError"),
        "{{ messages.append(1) }}": (422, "SecurityError"),
        "{% include 'other' %}": (422, "no loader"),
        "{% for a in range(99999) %}{{ 'x' * 99 }}{% endfor %}": (413, "characters"),
        "{{ ('x' * 10**9) | length }}": (413, "bytes"),
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": (413, "2 s"),
        "still {{ 'there' }}": "still there",
    }

    async def render_all():
        helpers, messages = HelperPool(1), [{"role": "user", "content": "<é> {{ 1 }}"}] * 2
        try:
            for source, result in expected.items():
                rendering = helpers.run(chat.render, ChatTemplate(source, {"bos_token": "<s>"}, ()), messages)
                if isinstance(result, str):
                    assert (await rendering).text == result
                    continue
                with pytest.raises(ApiError, match=result[1]) as refusal:
                    await rendering
                assert refusal.value.status == result[0]
        finally:
            for helper in helpers._idle:
                helper.stop()
                await helper.process.wait()

    asyncio.run(render_all())
