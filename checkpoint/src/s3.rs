//! The clients of an S3 bucket.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientConfigKey, RetryConfig};

/// How long a request that moves no data may take, with all its retries.
pub(crate) const METADATA_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a request that moves a file may take, with all its retries. In this time, a link of 2
/// Mb/s carries the parallel uploads of four servers. TCP notices a dead connection much sooner.
pub(crate) const TRANSFER_TIMEOUT: Duration = Duration::from_mins(20);

/// Returns a client with the endpoint and credentials of the `AWS_*` variables.
pub(crate) fn client(bucket: &str, timeout: Duration) -> object_store::Result<AmazonS3> {
    let seconds = format!("{}s", timeout.as_secs());
    let builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { retry_timeout: timeout, ..RetryConfig::default() })
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), seconds);
    let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key));
    match builder.clone().build() {
        // The HTTP client fails to start on a host with no CA certificates, which plain HTTP does
        // not need.
        Err(_) if endpoint.is_some_and(|url| url.starts_with("http://")) => builder
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::NoSystemCertificates), "true")
            .build(),
        built => built,
    }
}
