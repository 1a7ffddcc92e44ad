//! Certificates for a job.

use gradmill::Config;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::{TempDir, tempdir};

use super::Job;

/// The files of an authority, and of one certificate from it.
pub struct Credentials(TempDir);

impl Credentials {
    pub fn for_name(name: &str) -> Self {
        let mut authority = CertificateParams::new([]).unwrap();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (key, folder) = (KeyPair::generate().unwrap(), tempdir().unwrap());
        let certificate =
            CertificateParams::new([name.into()]).unwrap().signed_by(&key, &authority).unwrap();
        for (file, pem) in
            [("CA", authority.pem()), ("CERT", certificate.pem()), ("KEY", key.serialize_pem())]
        {
            // As an editor on Windows leaves it.
            std::fs::write(
                folder.path().join(file),
                format!("\u{feff}{}", pem.replace('\n', "\r\n")),
            )
            .unwrap();
        }
        Self(folder)
    }

    pub fn add_to(&self, config: &Config, files: &[&str]) -> Config {
        files.iter().fold(config.clone(), |config, file| {
            config.with(format!("GRADMILL_TLS_{file}"), self.0.path().join(file).display())
        })
    }

    /// Its nodes have all three files. Returns the settings without them too.
    pub fn secure(&self, mut job: Job) -> (Job, Config) {
        let plain = job.config.clone();
        job.config = self.add_to(&plain, &["CA", "CERT", "KEY"]);
        (job, plain)
    }
}
