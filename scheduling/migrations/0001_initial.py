import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cluster", "0001_initial"),
        ("detection", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="JobPolicy",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="policy",
                        serialize=False,
                        to="cluster.job",
                    ),
                ),
                (
                    "approval",
                    models.CharField(
                        choices=[
                            ("manual", "An operator approves every proposal"),
                            ("dead_devices", "Automatic for dead devices only"),
                            ("above_gain", "Automatic above a stated gain"),
                        ],
                        default="manual",
                        max_length=16,
                    ),
                ),
                ("minimum_gain", models.FloatField(default=1.2)),
                (
                    "planner",
                    models.CharField(
                        choices=[
                            ("default", "Search whole plans"),
                            ("paper", "The ResiHP paper's method"),
                        ],
                        default="default",
                        max_length=16,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Proposal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("approved", "approved"),
                            ("applying", "applying"),
                            ("applied", "applied"),
                            ("verified", "verified"),
                            ("rejected", "rejected"),
                            ("superseded", "superseded"),
                            ("expired", "expired"),
                            ("failed", "failed"),
                            ("rolled_back", "rolled back"),
                        ],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("state_reason", models.TextField(blank=True)),
                ("attempt", models.IntegerField()),
                ("base_generation", models.IntegerField()),
                ("generation", models.IntegerField(null=True)),
                ("option_body", models.JSONField()),
                ("alternatives_body", models.JSONField(default=list)),
                ("remedy_body", models.BinaryField()),
                ("previews", models.JSONField(default=dict)),
                ("reversible", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("decided_at", models.DateTimeField(null=True)),
                ("first_sample", models.BigIntegerField(default=0)),
                ("decided_by", models.TextField(blank=True)),
                ("applied_at", models.DateTimeField(null=True)),
                ("applied_step", models.BigIntegerField(null=True)),
                ("measured_pause_s", models.FloatField(null=True)),
                ("baseline_step_s", models.FloatField(null=True)),
                ("measured_step_s", models.FloatField(null=True)),
                ("measured_gain", models.FloatField(null=True)),
                ("fell_short", models.BooleanField(default=False)),
                ("recovered_gpu_hours", models.FloatField(default=0)),
                ("credited_sample", models.BigIntegerField(default=-1)),
                (
                    "command",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        to="cluster.commandrow",
                    ),
                ),
                (
                    "incidents",
                    models.ManyToManyField(related_name="proposals", to="detection.incidentrow"),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="proposals",
                        to="cluster.job",
                    ),
                ),
                (
                    "rolls_back",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="rollbacks",
                        to="scheduling.proposal",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="PlanRequest",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("asked_by", models.TextField(blank=True)),
                ("without_devices", models.JSONField(default=list)),
                ("attempt", models.IntegerField(default=0)),
                ("generation", models.IntegerField(default=0)),
                ("faults_body", models.JSONField(default=dict)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("answered_at", models.DateTimeField(null=True)),
                ("advice", models.TextField(blank=True)),
                ("options_body", models.JSONField(default=list)),
                (
                    "incidents",
                    models.ManyToManyField(
                        related_name="plan_requests", to="detection.incidentrow"
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="plan_requests",
                        to="cluster.job",
                    ),
                ),
                (
                    "proposal",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="request",
                        to="scheduling.proposal",
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="proposal",
            index=models.Index(fields=["state"], name="scheduling__state_c28c9a_idx"),
        ),
    ]
