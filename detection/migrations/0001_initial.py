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
            name="DetectorSnapshot",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="snapshot",
                        serialize=False,
                        to="cluster.job",
                    ),
                ),
                ("first_sample", models.BigIntegerField(default=0)),
                ("samples", models.BigIntegerField()),
                ("attempt", models.IntegerField()),
                ("step", models.BigIntegerField()),
                ("generation", models.IntegerField()),
                ("body", models.BinaryField()),
            ],
        ),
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
                ("overruled", models.BooleanField(default=False)),
                ("samples", models.BigIntegerField(default=0)),
                ("attempt", models.IntegerField(null=True)),
                ("step", models.BigIntegerField(null=True)),
                ("generation", models.IntegerField(default=0)),
                ("judged_at", models.DateTimeField(null=True)),
                ("observed_s", models.FloatField(null=True)),
                ("throughput", models.FloatField(null=True)),
                ("launch_step_s", models.FloatField(null=True)),
                ("lost_gpu_hours", models.FloatField(default=0)),
                ("unheard_nodes", models.JSONField(default=list)),
                ("longest_stalls_s", models.JSONField(default=dict)),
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
                ("last_attempt", models.IntegerField(default=0)),
                ("lost_gpu_hours", models.FloatField(default=0)),
                ("opened_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("closed_at", models.DateTimeField(db_index=True, null=True)),
                ("acknowledged_at", models.DateTimeField(null=True)),
                ("acknowledged_by", models.TextField(blank=True)),
                ("false_alarm", models.BooleanField(default=False)),
                ("confirmed", models.BooleanField(default=True)),
                ("resolution", models.TextField(blank=True)),
                ("validation_body", models.JSONField(default=dict)),
                ("stoppage_body", models.JSONField(null=True)),
                ("probing_until", models.DateTimeField(null=True)),
                ("excluded_ranks", models.JSONField(null=True)),
                ("recovered_at", models.DateTimeField(null=True)),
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
            name="Rollup",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("span", models.IntegerField()),
                ("sample", models.BigIntegerField()),
                ("attempt", models.IntegerField()),
                ("step", models.BigIntegerField()),
                ("generation", models.IntegerField()),
                ("at", models.DateTimeField()),
                ("observed_s", models.FloatField()),
                ("peak_s", models.FloatField()),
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
                        related_name="rollups",
                        to="cluster.job",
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
                ("parts", models.IntegerField(default=0)),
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
            model_name="rollup",
            index=models.Index(fields=["job", "at"], name="detection_r_job_id_fa8e5a_idx"),
        ),
        migrations.AddConstraint(
            model_name="rollup",
            constraint=models.UniqueConstraint(fields=("job", "span", "sample"), name="one_rollup"),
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
