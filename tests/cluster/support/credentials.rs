//! Certificates for a job.

use gradmill::Config;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::{TempDir, tempdir};

use super::Job;

/// The PEM files of a certificate authority, and of one certificate that it has signed.
pub struct Credentials(TempDir);

impl Credentials {
    pub fn for_name(name: &str) -> Self {
        let mut authority = CertificateParams::new([]).unwrap();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let folder = tempdir().unwrap();
        let certificate =
            CertificateParams::new([name.into()]).unwrap().signed_by(&key, &authority).unwrap();
        for (file, pem) in
            [("CA", authority.pem()), ("CERT", certificate.pem()), ("KEY", key.serialize_pem())]
        {
            // The files have a byte order mark and CRLF, as an editor on Windows would leave them.
            std::fs::write(
                folder.path().join(file),
                format!("\u{feff}{}", pem.replace('\n', "\r\n")),
            )
            .unwrap();
        }
        Self(folder)
    }

    /// Returns `config` with the paths of `files`, which are any of "CA", "CERT" and "KEY".
    pub fn add_to(&self, config: &Config, files: &[&str]) -> Config {
        files.iter().fold(config.clone(), |config, file| {
            config.with(format!("GRADMILL_TLS_{file}"), self.0.path().join(file).display())
        })
    }

    /// Gives the job's nodes all three files. Also returns the job's configuration without them.
    pub fn secure(&self, mut job: Job) -> (Job, Config) {
        let plain = job.config.clone();
        job.config = self.add_to(&plain, &["CA", "CERT", "KEY"]);
        (job, plain)
    }
}
