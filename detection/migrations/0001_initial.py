import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cluster", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="JobHealth",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="health",
                        serialize=False,
                        to="cluster.job",
                    ),
                ),
                ("sensitivity", models.CharField(default="normal", max_length=16)),
                ("state", models.CharField(default="calibrating", max_length=32)),
                ("state_reason", models.TextField(blank=True)),
                ("samples", models.BigIntegerField(default=0)),
                ("attempt", models.IntegerField(null=True)),
                ("step", models.BigIntegerField(null=True)),
                ("judged_at", models.DateTimeField(null=True)),
                ("observed_s", models.FloatField(null=True)),
                ("throughput", models.FloatField(null=True)),
                ("lost_gpu_hours", models.FloatField(default=0)),
                ("findings_body", models.JSONField(default=list)),
                ("profile_body", models.BinaryField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="IncidentRow",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.TextField()),
                ("kind", models.CharField(max_length=16)),
                ("body", models.JSONField()),
                ("lost_gpu_hours", models.FloatField(default=0)),
                ("opened_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("closed_at", models.DateTimeField(db_index=True, null=True)),
                ("acknowledged_at", models.DateTimeField(null=True)),
                ("acknowledged_by", models.TextField(blank=True)),
                ("false_alarm", models.BooleanField(default=False)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="incidents",
                        to="cluster.job",
                    ),
                ),
                ("nodes", models.ManyToManyField(related_name="incidents", to="cluster.node")),
            ],
        ),
        migrations.CreateModel(
            name="Comment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("author", models.TextField()),
                ("text", models.TextField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "incident",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="comments",
                        to="detection.incidentrow",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="StepSummary",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("sample", models.BigIntegerField()),
                ("attempt", models.IntegerField()),
                ("step", models.BigIntegerField()),
                ("generation", models.IntegerField()),
                ("at", models.DateTimeField()),
                ("state", models.CharField(max_length=32)),
                ("observed_s", models.FloatField()),
                ("expected_s", models.FloatField(null=True)),
                ("low_s", models.FloatField(null=True)),
                ("high_s", models.FloatField(null=True)),
                ("tokens", models.FloatField(null=True)),
                ("load", models.FloatField(null=True)),
                ("pause", models.CharField(blank=True, max_length=16)),
                ("lost_gpu_hours", models.FloatField(default=0)),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="summaries",
                        to="cluster.job",
                    ),
                ),
            ],
        ),
        migrations.AddConstraint(
            model_name="incidentrow",
            constraint=models.UniqueConstraint(fields=("job", "key"), name="one_incident"),
        ),
        migrations.AddIndex(
            model_name="stepsummary",
            index=models.Index(fields=["job", "at"], name="detection_s_job_id_e24e06_idx"),
        ),
        migrations.AddConstraint(
            model_name="stepsummary",
            constraint=models.UniqueConstraint(fields=("job", "sample"), name="one_summary"),
        ),
    ]
