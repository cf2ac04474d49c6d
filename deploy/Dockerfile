FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --system --create-home resihp
USER resihp
ENTRYPOINT ["resihp"]
CMD ["serve", "--host", "0.0.0.0"]
