"""Addresses of the dashboard's pages and actions."""

from django.templatetags.static import static
from django.urls import path
from django.views.generic import RedirectView

from frontend.views import analysis, assets, fleet, incidents, jobs, nodes, proposals, sessions
from frontend.views.settings import access, alerts, policies

urlpatterns = [
    path("", fleet.fleet, name="fleet"),
    path("login/", sessions.log_in, name="login"),
    path("logout/", sessions.log_out, name="logout"),
    path("sign-in/<str:key>/", sessions.sign_in, name="sign-in"),
    path("favicon.ico", RedirectView.as_view(url=static("frontend/logo.svg")), name="favicon"),
    path("assets/plotly.js", assets.plotly_js, name="plotly"),
    path("jobs/<int:pk>/", jobs.job, name="job"),
    path("jobs/<int:pk>/timeline/", jobs.timeline, name="timeline"),
    path("jobs/<int:pk>/steps.csv", jobs.export, name="export"),
    path("jobs/<int:pk>/what-if/", proposals.ask_what_if, name="ask-what-if"),
    path("jobs/<int:pk>/policy/", policies.save_policy, name="save-policy"),
    path("incidents/", incidents.incidents, name="incidents"),
    path("incidents/<int:pk>/", incidents.incident, name="incident"),
    path("incidents/<int:pk>/acknowledge/", incidents.acknowledge, name="acknowledge"),
    path("incidents/<int:pk>/comment/", incidents.comment, name="comment"),
    path("incidents/<int:pk>/false-alarm/", incidents.mark_false_alarm, name="mark-false-alarm"),
    path("incidents/<int:pk>/silence/", alerts.silence_incident, name="silence-incident"),
    path("proposals/", proposals.proposals, name="proposals"),
    path("proposals/<int:pk>/", proposals.proposal, name="proposal"),
    path("proposals/<int:pk>/approve/", proposals.approve, name="approve"),
    path("proposals/<int:pk>/reject/", proposals.reject, name="reject"),
    path("proposals/<int:pk>/roll-back/", proposals.roll_back, name="roll-back"),
    path("questions/<int:pk>/", proposals.question, name="question"),
    path("nodes/", nodes.nodes, name="nodes"),
    path("nodes/<int:pk>/", nodes.node, name="node"),
    path("nodes/<int:pk>/drain/", nodes.drain, name="drain"),
    path("nodes/<int:pk>/return/", nodes.undrain, name="undrain"),
    path("presences/<int:pk>/what-if/", nodes.ask_without_node, name="ask-without-node"),
    path("analyze/", analysis.analyze, name="analyze"),
    path("settings/", policies.policies, name="policies"),
    path("settings/channels/", alerts.channels, name="channels"),
    path("settings/channels/add/", alerts.add_channel, name="add-channel"),
    path("settings/channels/<int:pk>/", alerts.update_channel, name="update-channel"),
    path("settings/channels/<int:pk>/test/", alerts.try_channel, name="try-channel"),
    path("settings/channels/<int:pk>/remove/", alerts.remove_channel, name="remove-channel"),
    path("settings/deliveries/", alerts.deliveries, name="deliveries"),
    path("settings/silences/", alerts.silences, name="silences"),
    path("settings/silences/add/", alerts.add_silence, name="add-silence"),
    path("settings/silences/<int:pk>/end/", alerts.end_silence, name="end-silence"),
    path("settings/users/", access.users, name="users"),
    path("settings/users/add/", access.add_user, name="add-user"),
    path("settings/users/<int:pk>/role/", access.set_role, name="set-role"),
    path("settings/users/<int:pk>/password/", access.set_password, name="set-password"),
    path("settings/users/<int:pk>/remove/", access.remove_user, name="remove-user"),
    path("settings/tokens/", access.tokens, name="tokens"),
    path("settings/tokens/add/", access.add_token, name="add-token"),
    path("settings/tokens/<int:pk>/revoke/", access.revoke_token, name="revoke-token"),
    path("settings/audit/", access.audit, name="audit"),
]
